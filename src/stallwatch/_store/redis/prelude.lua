-- The start of both scripts. KEYS[1] is the half's own hash, and ARGV is the prefix, the name of
-- an operation and its request. Times are microseconds since the epoch, by the server's clock.

local FORMAT = 1

local call = redis.call
local null = cjson.null
local meta_key, prefix, request = KEYS[1], ARGV[1], cjson.decode(ARGV[3])
local time = call('TIME')
local now = time[1] * 1000000 + time[2]
local operations = {}

-- Lua and cjson would keep only 14 digits.
local function digits(number)
  return string.format('%.0f', number)
end

local function read_hash(key)
  local flat = call('HGETALL', key)
  if #flat == 0 then return nil end
  local hash = {}
  for i = 1, #flat, 2 do hash[flat[i]] = flat[i + 1] end
  return hash
end

local function refusal()
  local kind = call('TYPE', meta_key).ok
  if kind == 'none' then return nil end
  local format = kind == 'hash' and tonumber(call('HGET', meta_key, 'stallwatch_format'))
  if not format then
    return 'the key ' .. meta_key .. ' belongs to another program, so choose another prefix'
  elseif format > FORMAT then
    return 'a newer stallwatch wrote it (format ' .. format .. '; this release reads ' .. FORMAT
      .. '), so upgrade stallwatch'
  end
end

local refused = refusal()
if refused then return redis.error_reply('ERR ' .. refused) end
