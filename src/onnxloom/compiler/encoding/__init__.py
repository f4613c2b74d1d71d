"""From a finished Program to the plain data of an executable."""
