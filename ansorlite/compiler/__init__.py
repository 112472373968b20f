"""From a network to an executable: import, fuse, choose, build, and compare."""
