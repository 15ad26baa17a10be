# stallwatch reads the `agent:` section. These limits are seconds, so that you can watch them
# fire. A real model needs longer: delete a line to get the default that is beside it.
agent:
  idle_timeout: 6s      # 30 min. A warning comes at half of it; pings alone end at twice it.
  notify_interval: 8s   # 10 min
  max_iterations: 10    # none. stallwatch only shows it; agent.py enforces it.
  max_queued: 100       # 10000
