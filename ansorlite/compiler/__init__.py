"""From a program and its schedules to a plan, and the `Model` and `Kernel` that users hold."""
