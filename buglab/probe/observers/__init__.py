"""One module for each family of torch calls that the probe watches."""
