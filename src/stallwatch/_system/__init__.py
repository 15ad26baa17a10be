"""What stallwatch needs of the process and the machine: time, threads, the log, stacks, pids."""
