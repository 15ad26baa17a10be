"""What happens to the people in three real gateways, without stallwatch and with it."""
