"""Python's original file functions, for buglab's own use. These are never replaced."""

import io
import os

FileIO = io.FileIO
access = os.access
chdir = os.chdir
chmod = os.chmod
getcwd = os.getcwd
link = os.link
listdir = os.listdir
lstat = os.lstat
mkdir = os.mkdir
open_descriptor = os.open
open_file = io.open
readlink = os.readlink
rename = os.rename
rmdir = os.rmdir
scandir = os.scandir
stat = os.stat
symlink = os.symlink
unlink = os.unlink
utime = os.utime
