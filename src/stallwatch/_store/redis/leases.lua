-- The operations of leases.py. The rules are those at the top of sqlite/lines.py, and
-- docs/store-format.md lists the keys.
--
-- Any one key may be missing, if the server evicts keys. What it knew is worked out again where
-- that is safe. Otherwise it counts as lost data: its owner is dropped, and grants are held back.

local CLOCK_CAP = 2 ^ 52
local AUDIT_STEP = 200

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

-- Missing keys

-- The owner, if one is known, may be using a session, so it is given the time to learn and to stop.
local function give_up_on(owner)
  local expires = owner and tonumber(call('ZSCORE', awake, owner)) or 0
  meta.hold_until = math.max(meta.hold_until, now + request.ttl * 1000000, expires)
  if owner then drop(owner) end
end

-- Whether the ticket can still leave, and its owner. An owner that could never expire is given
-- one more term.
local function examine(serial)
  local owner, id = unpack(call('HMGET', ticket_key(serial), 'owner', 'ticket'))
  if not owner or call('HGET', tickets_key(owner), id) ~= serial then return false, owner end
  if not call('ZSCORE', awake, owner) and not call('ZSCORE', dormant, owner) then
    call('ZADD', awake, digits(now + request.ttl * 1000000), owner)
  end
  return true, owner
end

-- Whether each of the tickets is still there, and in its line.
local function are_whole(serials)
  for _, serial in ipairs(serials) do
    local line = call('HGET', ticket_key(serial), 'line')
    if not line or not call('ZSCORE', line_key(line), serial) then return false end
  end
  return true
end

-- A line that was evicted looks like a free session, except that the session's last run is active.
-- The records are only a hint here, so a fault in them is ignored.
local function check_empty(line, caller)
  local id = redis.pcall('ZREVRANGE', prefix .. 'runs:' .. line, 0, 0)[1]
  if not id then return end
  local state, owner = unpack(redis.pcall('HMGET', prefix .. 'run:' .. id, 'state', 'owner'))
  if state ~= 'active' or owner == caller or not is_live(owner) then return end
  if not are_whole(call('HVALS', tickets_key(owner))) then give_up_on(owner) end
end

-- Clears a line whose first ticket would block it for ever. The caller has checked its own index
-- of tickets, so a stray ticket with its name is from an earlier generation.
local function mend(line, caller)
  local first = at(line, 0)
  if not first then return check_empty(line, caller) end
  if examine(first) then return end
  for _, serial in ipairs(call('ZRANGE', line_key(line), 0, -1)) do
    local is_sound, owner = examine(serial)
    if not is_sound then
      give_up_on(owner ~= caller and owner)
      call('DEL', ticket_key(serial))
      call('ZREM', line_key(line), serial)
    end
  end
end

-- An owner cannot tell by itself that a key has gone, so ten times in a term its tickets are
-- audited, in steps that do not hold up the server. Gives those that are due now.
local function due_for_audit(owner, known)
  local audited, place = tonumber(known and known.audited or 0), known and known.audit_place or '0'
  if place == '0' and math.abs(now - audited) < request.ttl * 100000 then return {} end
  local step, serials = call('HSCAN', tickets_key(owner), place, 'COUNT', AUDIT_STEP), {}
  for i = 2, #step[2], 2 do serials[#serials + 1] = step[2][i] end
  return serials, step[1]
end

-- Gets the tickets' lines moving, and repeats the news that their owner has missed.
local function audit(owner, serials)
  local pending = {}
  for _, entry in ipairs(call('ZRANGE', news_key(owner), 0, -1)) do
    pending[string.match(entry, '^%d+ (.*)$')] = true
  end
  for _, serial in ipairs(serials) do
    local ticket = read_hash(ticket_key(serial)) or {} -- It may have just left.
    ticket.granted = ticket.since
    for _, kind in ipairs({'granted', 'requested', 'superseded'}) do
      local is_unheard = ticket[kind] and not ticket['heard_' .. kind]
      if is_unheard and not pending[kind .. ' ' .. ticket.ticket] then
        tell(owner, ticket.ticket, kind)
      end
    end
    if ticket.line and not ticket.granted then
      mend(ticket.line, owner)
      vacated[#vacated + 1] = ticket.line
    end
  end
end

local function confirm_news(owner, cursor)
  for _, entry in ipairs(call('ZRANGEBYSCORE', news_key(owner), '-inf', digits(cursor))) do
    local kind, id = string.match(entry, '^%d+ (%a+) (.*)$')
    local serial = call('HGET', tickets_key(owner), id)
    if serial and call('EXISTS', ticket_key(serial)) == 1 then
      call('HSET', ticket_key(serial), 'heard_' .. kind, 1)
    end
  end
  call('ZREMRANGEBYSCORE', news_key(owner), '-inf', digits(cursor))
end

-- Joining

local function join(owner, id, line, session, if_busy, is_lock)
  mend(line, owner)
  local first = owner_at(line, 0)
  local must_wait = meta.hold_until ~= 0 or (first and not call('ZSCORE', dormant, first))
  if must_wait and if_busy == 'reject' then return tell(owner, id, 'busy') end
  local last = first and owner_at(line, -1)
  for _, other in ipairs({first, last}) do
    if other and call('ZSCORE', dormant, other) then drop(other) end
  end
  if if_busy == 'replace' then
    -- All that are ahead of a superseded ticket are superseded too.
    local place = -1
    while at(line, place) and ask_to_end(at(line, place), 'superseded') do place = place - 1 end
  end
  local serial = tell(owner, id, must_wait and 'waiting' or 'granted')
  call('HSET', ticket_key(serial), 'owner', owner, 'ticket', id, 'line', line,
    'session', session, 'is_lock', is_lock and 1 or 0)
  if not must_wait then call('HSET', ticket_key(serial), 'since', digits(now)) end
  call('ZADD', line_key(line), serial, serial)
  call('HSET', tickets_key(owner), id, serial)
end

-- The owner's generation. Forgets the news that it has had, and notices lost data.
local function recognise(owner, known, cursor)
  if cursor == null then return known and known.generation or digits(next_number()) end
  meta.counter = math.max(meta.counter, cursor)
  if known and cursor <= tonumber(known.cursor) then
    confirm_news(owner, cursor)
    return known.generation
  end
  if known or not (meta.born < cursor and cursor < meta.dropped) then
    if cursor > meta.born then meta.born, meta.born_at = next_number(), now end
    local hold_until = meta.born_at + request.ttl * 1000000
    if hold_until > now then meta.hold_until = math.max(meta.hold_until, hold_until) end
    drop(owner)
  end
  return digits(next_number())
end

function operations.exchange()
  local owner = request.owner
  local known = read_hash(owner_key(owner))
  if known and known.client == request.client and tonumber(known.call) > request.call then
    return null -- overtaken by its repeat, so nobody is waiting for the answer
  end
  local due, audit_place = due_for_audit(owner, known)
  local count = call('HLEN', tickets_key(owner))
  local expected = not known and 0 or tonumber(known.tickets) or count
  if count ~= expected or not are_whole(due) then
    give_up_on(owner)
    known = nil
  end
  local generation = recognise(owner, known, request.cursor)
  call('ZREM', dormant, owner)
  call('ZADD', awake, digits(now + request.ttl * 1000000), owner)

  local settled = {}
  for _, id in ipairs(request.leave) do
    settled[id] = true
    local serial = call('HGET', tickets_key(owner), id)
    if serial then
      call('HDEL', tickets_key(owner), id)
      remove(serial)
    end
  end
  if due[1] then audit(owner, due) end
  sweep(owner)
  for _, entry in ipairs(request.join[1] and call('ZRANGE', news_key(owner), 0, -1) or {}) do
    local id = string.match(entry, '^%d+ busy (.*)$')
    if id then settled[id] = true end
  end
  for _, ticket in ipairs(request.join) do
    local id = ticket[1]
    if not settled[id] and call('HEXISTS', tickets_key(owner), id) == 0 then
      join(owner, unpack(ticket))
    end
    settled[id] = true
  end

  local cursor = digits(next_number())
  call('HSET', owner_key(owner), 'generation', generation, 'cursor', cursor,
    'client', request.client, 'call', digits(request.call),
    'tickets', call('HLEN', tickets_key(owner)))
  if audit_place then
    call('HSET', owner_key(owner), 'audited', digits(now), 'audit_place', audit_place)
  end
  save_meta()
  return {generation, cursor, call('ZRANGE', news_key(owner), 0, -1)}
end

function operations.renew()
  local owner = request.owner
  local generation, cursor = unpack(call('HMGET', owner_key(owner), 'generation', 'cursor'))
  if generation ~= request.generation or tonumber(cursor) < request.cursor then return false end
  local expires = tonumber(call('ZSCORE', awake, owner) or 0)
  call('ZREM', dormant, owner)
  call('ZADD', awake, digits(math.max(expires, now + request.ttl * 1000000)), owner)
  return true
end

function operations.drop()
  if drop(request.owner) then
    grant()
    save_meta()
  end
  return true
end

local function live_tickets(line)
  local ids, serials = {}, {}
  for _, serial in ipairs(call('ZRANGE', line_key(line), 0, -1)) do
    local owner, id = unpack(call('HMGET', ticket_key(serial), 'owner', 'ticket'))
    if is_live(owner) then ids[#ids + 1], serials[#serials + 1] = id, serial end
  end
  return ids, serials
end

function operations.line()
  return (live_tickets(request.line))
end

function operations.cancel()
  local ids, serials = live_tickets(request.line)
  for _, serial in ipairs(serials) do ask_to_end(serial, 'requested') end
  if ids[1] then save_meta() end
  return ids
end

function operations.held()
  local rows = {}
  local function add(serial)
    local ticket = call('HMGET', ticket_key(serial), 'session', 'is_lock', 'since')
    if ticket[3] then rows[#rows + 1] = {serial, unpack(ticket)} end
  end
  if request.line ~= null then
    local owner = owner_at(request.line, 0)
    if owner and is_live(owner) then add(at(request.line, 0)) end
  else
    for _, owner in ipairs(call('ZRANGEBYSCORE', awake, '(' .. digits(now), '+inf')) do
      for _, serial in ipairs(call('HVALS', tickets_key(owner))) do add(serial) end
    end
  end
  return rows
end

return cjson.encode(operations[ARGV[2]]())
