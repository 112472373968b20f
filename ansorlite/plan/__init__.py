"""How things are run, as plain data: targets, schedules, kernels, plans and records."""
