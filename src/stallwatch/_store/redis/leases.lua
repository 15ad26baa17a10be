-- The operations of leases.py. In the script, this follows lines.lua and repairs.lua.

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
