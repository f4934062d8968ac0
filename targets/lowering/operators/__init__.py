"""Each module here rewrites operators that a release lacks or gets wrong."""
