-- The operations of records.py. __init__.py lists the keys.

local active, overview, ended = prefix .. 'active', prefix .. 'overview', prefix .. 'ended'

local function run_key(id) return prefix .. 'run:' .. id end
local function session_key(digest) return prefix .. 'runs:' .. digest end

local function latest_of(digest)
  return call('ZREVRANGE', session_key(digest), 0, 0, 'WITHSCORES')
end

local function rows_of(ids)
  local rows = {}
  for _, id in ipairs(ids) do
    local run = read_hash(run_key(id))
    if run then
      rows[#rows + 1] = {
        run.serial, id, run.session or null, run.owner, run.state, run.reason or null,
        run.liveness, run.revision, run.details, (now - run.written) / 1000000,
      }
    end
  end
  return rows
end

local function insert(id, session, digest)
  if call('HSETNX', meta_key, 'stallwatch_format', FORMAT) == 1 then
    -- If only the counter was lost, it goes on from the newest run.
    call('HSET', meta_key, 'counter', call('ZREVRANGE', overview, 0, 0, 'WITHSCORES')[2] or 0)
  end
  call('HSET', run_key(id), 'serial', call('HINCRBY', meta_key, 'counter', 1))
  if session ~= null then
    call('HSET', run_key(id), 'session', session, 'digest', digest)
    local previous = latest_of(digest)[1]
    if previous then call('ZREM', overview, previous) end
  end
end

-- Done at each write of an active run, which puts it back in an index that was evicted.
local function list(id, digest)
  local serial = call('HGET', run_key(id), 'serial')
  if digest ~= null then call('ZADD', session_key(digest), serial, id) end
  if digest == null or latest_of(digest)[1] == id then call('ZADD', overview, serial, id) end
  call('ZADD', active, serial, id)
end

-- Only for a run that is new or active.
local function set_state(id, state, reason, liveness)
  local key = run_key(id)
  call('HSET', key, 'state', state, 'liveness', liveness, 'written', digits(now))
  if reason == null then call('HDEL', key, 'reason') else call('HSET', key, 'reason', reason) end
  if state ~= 'active' then
    call('ZADD', ended, digits(now), id)
    call('ZREM', active, id)
    if call('HEXISTS', key, 'session') == 0 then call('ZREM', overview, id) end
  end
end

local function write(id, session, owner, state, reason, liveness, revision, details, digest)
  local key = run_key(id)
  local was, had, at = unpack(call('HMGET', key, 'state', 'liveness', 'revision'))
  if was and revision < tonumber(at) then return end
  if not was then insert(id, session, digest) end
  local final = was and was ~= 'active'
  if final then
    call('HSET', key, 'liveness', had == 'exited' and had or liveness, 'written', digits(now))
  else
    list(id, digest)
    set_state(id, state, reason, liveness)
  end
  if not final or state ~= 'active' then
    call('HSET', key, 'owner', owner, 'revision', digits(revision), 'details', details)
  end
end

function operations.write()
  local last, differing = {}, {}
  for _, row in ipairs(request.rows) do
    write(unpack(row))
    last[row[1]] = row
  end
  for id, row in pairs(last) do
    local state, reason = unpack(call('HMGET', run_key(id), 'state', 'reason'))
    if state ~= 'active' and (state ~= row[4] or (reason or null) ~= row[5]) then
      differing[#differing + 1] = id
    end
  end
  return rows_of(differing)
end

function operations.finish()
  local state, revision = unpack(call('HMGET', run_key(request.run_id), 'state', 'revision'))
  if state ~= 'active' or tonumber(revision) ~= request.revision then return false end
  set_state(request.run_id, request.state, request.reason, request.liveness)
  return true
end

function operations.latest()
  return rows_of({latest_of(request.digest)[1]})
end

function operations.page()
  local index, after = prefix .. request.index, '(' .. digits(request.after)
  local ids, is_whole
  repeat -- A page that was short of an evicted run would be taken for the last.
    ids, is_whole = call('ZRANGEBYSCORE', index, after, '+inf', 'LIMIT', 0, request.limit), true
    for _, id in ipairs(ids) do
      if call('EXISTS', run_key(id)) == 0 then
        call('ZREM', index, id)
        is_whole = false
      end
    end
  until is_whole
  return rows_of(ids)
end

-- Only `ended` lists every ended run. A whole batch has one time there, so a page is placed by
-- the id and time of the last run before it.
local function rank_after(id, ended_at)
  if call('ZSCORE', ended, id) == ended_at then return call('ZRANK', ended, id) + 1 end
  -- It has been pruned, and pruning goes in order, so all that came before it have been too.
  return call('ZCOUNT', ended, '-inf', '(' .. ended_at)
end

function operations.completed()
  local first = request.after == null and 0 or rank_after(unpack(request.after))
  local ids, rows = call('ZRANGE', ended, first, first + request.limit - 1), {}
  for _, id in ipairs(ids) do
    local state, text = unpack(call('HMGET', run_key(id), 'state', 'details'))
    if state == 'completed' then
      local details, row = cjson.decode(text), {}
      for index, key in ipairs(request.keys) do row[index] = details[key] or null end
      rows[#rows + 1] = row
    end
  end
  local last = ids[request.limit]
  return {rows = rows, last = last and {last, call('ZSCORE', ended, last)}}
end

function operations.prune()
  local before = '(' .. digits(now - request.age * 1000000)
  local ids = call('ZRANGEBYSCORE', ended, '-inf', before, 'LIMIT', 0, request.limit)
  for _, id in ipairs(ids) do
    local digest = call('HGET', run_key(id), 'digest')
    call('DEL', run_key(id))
    call('ZREM', ended, id)
    call('ZREM', overview, id)
    if digest then
      call('ZREM', session_key(digest), id)
      local latest = latest_of(digest)
      if latest[1] then call('ZADD', overview, latest[2], latest[1]) end
    end
  end
  return #ids
end

return cjson.encode(operations[ARGV[2]]())
