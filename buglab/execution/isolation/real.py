"""The file functions as Python ships them, for the overlay's own use. Never rebound."""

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
