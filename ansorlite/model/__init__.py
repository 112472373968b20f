"""What a user holds: a `Model`, its sessions, a `Kernel`, and `load`."""
