# A gateway's config file. stallwatch reads the `agent:` section and ignores the rest.
agent:
  # Seconds, so that the demo is short. The default is 30 min.
  idle_timeout: 2s
  idle_warning: off
  notify_interval: 4s
  max_iterations: 90
  repeat_limit: 10
