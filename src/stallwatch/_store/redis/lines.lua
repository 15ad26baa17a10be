-- The sessions' lines, and how a session is passed on. The rules are those at the top of
-- sqlite/lines.py, and __init__.py lists the keys.

local CLOCK_CAP = 2 ^ 52

local awake, dormant = prefix .. 'owners', prefix .. 'dormant'

local function owner_key(owner) return prefix .. 'owner:' .. owner end
local function tickets_key(owner) return prefix .. 'tickets:' .. owner end
local function news_key(owner) return prefix .. 'news:' .. owner end
local function ticket_key(serial) return prefix .. 'ticket:' .. serial end
local function line_key(line) return prefix .. 'line:' .. line end

local floor = math.min(now, CLOCK_CAP)
local meta = read_hash(meta_key)
  or {counter = 0, born = floor, born_at = now, dropped = 0, hold_until = 0}
for name, value in pairs(meta) do meta[name] = tonumber(value) end
meta.counter = math.max(meta.counter, floor)

local function save_meta()
  call('HSET', meta_key, 'stallwatch_format', FORMAT, 'counter', digits(meta.counter),
    'born', digits(meta.born), 'born_at', digits(meta.born_at), 'dropped', digits(meta.dropped),
    'hold_until', digits(meta.hold_until))
end

local function next_number()
  meta.counter = meta.counter + 1
  return meta.counter
end

local function tell(owner, id, kind)
  local serial = digits(next_number())
  call('ZADD', news_key(owner), serial, serial .. ' ' .. kind .. ' ' .. id)
  return serial
end

local function ask_to_end(serial, kind)
  local owner, id = unpack(call('HMGET', ticket_key(serial), 'owner', 'ticket'))
  if not owner then return true end
  if call('HSETNX', ticket_key(serial), kind, 1) == 0 then return false end
  tell(owner, id, kind)
  return true
end

local function is_live(owner)
  local expires = owner and call('ZSCORE', awake, owner)
  return expires and tonumber(expires) > now
end

-- The serial of the ticket at a place in a line; -1 is the last.
local function at(line, place)
  return call('ZRANGE', line_key(line), place, place)[1]
end

local function owner_at(line, place)
  local serial = at(line, place)
  return serial and call('HGET', ticket_key(serial), 'owner')
end

-- Leaving and passing on

local vacated = {}

local function remove(serial)
  local line = call('HGET', ticket_key(serial), 'line')
  if not line then return end
  call('DEL', ticket_key(serial))
  call('ZREM', line_key(line), serial)
  vacated[#vacated + 1] = line
end

local function drop(owner)
  for _, serial in ipairs(call('HVALS', tickets_key(owner))) do remove(serial) end
  local found = call('DEL', owner_key(owner), tickets_key(owner), news_key(owner))
    + call('ZREM', awake, owner) + call('ZREM', dormant, owner)
  if found == 0 then return false end
  meta.dropped = next_number()
  return true
end

local function grant()
  for _, line in ipairs(meta.hold_until == 0 and vacated or {}) do
    local first = at(line, 0)
    local owner = first and call('HGET', ticket_key(first), 'owner')
    if owner and call('HSETNX', ticket_key(first), 'since', digits(now)) == 1 then
      tell(owner, call('HGET', ticket_key(first), 'ticket'), 'granted')
    end
  end
  vacated = {}
end

local function keeps_waiting(owner)
  for _, serial in ipairs(call('HVALS', tickets_key(owner))) do
    local line = call('HGET', ticket_key(serial), 'line')
    local behind = line
      and call('ZRANGEBYSCORE', line_key(line), '(' .. serial, '+inf', 'LIMIT', 0, 1)[1]
    if behind and call('HGET', ticket_key(behind), 'owner') ~= owner then return true end
  end
  return false
end

local function end_hold()
  meta.hold_until = 0
  for _, owners in ipairs({awake, dormant}) do
    for _, owner in ipairs(call('ZRANGE', owners, 0, -1)) do
      for _, serial in ipairs(call('HVALS', tickets_key(owner))) do
        vacated[#vacated + 1] = call('HGET', ticket_key(serial), 'line') or nil
      end
    end
  end
end

local function sweep(caller)
  local going = {}
  local expired = call('ZRANGEBYSCORE', awake, '-inf', digits(now), 'WITHSCORES')
  for i = 1, #expired, 2 do
    local owner = expired[i]
    if owner ~= caller then
      call('ZREM', awake, owner)
      call('ZADD', dormant, expired[i + 1], owner)
      if keeps_waiting(owner) then going[#going + 1] = owner end
    end
  end
  for _, owner in ipairs(going) do drop(owner) end
  local long_ago = digits(now - request.dormant_life * 1000000)
  for _, owner in ipairs(call('ZRANGEBYSCORE', dormant, '-inf', long_ago)) do drop(owner) end
  if meta.hold_until ~= 0 and meta.hold_until <= now then end_hold() end
  grant()
end
