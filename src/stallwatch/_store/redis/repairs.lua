-- Any one key of the lines may be missing, if the server evicts keys. What it knew is worked out
-- again where that is safe. Otherwise its owner is dropped, and grants are held back.

local AUDIT_STEP = 200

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
