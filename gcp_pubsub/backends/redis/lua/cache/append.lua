-- Stores entries once for a token. With a mark for each, it leaves out the repeats of recent ones.
-- Returns the first new index, and each repeat's place and index.
local token, max_events, events_ttl, counter_ttl, count = ARGV[1], ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
local RECENT = 1000
local repeats = {}

local first = tonumber(redis.call('HGET', counter, 'next'))
local stored_at = first and redis.call('ZSCORE', tokens, token)
if stored_at then
  for place = 0, count - 1 do
    local index = redis.call('ZSCORE', tokens, token .. ' ' .. place)
    if index then repeats[#repeats + 1] = { place, tonumber(index) } end
  end
  return { tonumber(stored_at), repeats }
end
if not first then redis.call('UNLINK', events, tokens) end -- their counter may have been evicted
adopt()
local read = reader()

local function original_of(mark)
  local index = mark and tonumber(redis.call('ZSCORE', marks, mark))
  local entry = index and redis.call('XRANGE', events, index .. '-1', index .. '-1')[1]
  return entry and read(entry) ~= '' and index
end

local index = first or 0
for place = 0, count - 1 do
  local mark = ARGV[6 + count + place]
  local original = original_of(mark)
  if original then
    repeats[#repeats + 1] = { place, original }
  else
    redis.call('XADD', events, 'MAXLEN', max_events, index .. '-1', 'event', ARGV[6 + place])
    if mark then redis.call('ZADD', marks, index, mark) end
    index = index + 1
  end
end
redis.call('HSET', counter, 'next', index)
redis.call('HSETNX', counter, 'epoch', token)
redis.call('ZREMRANGEBYSCORE', marks, '-inf', index - RECENT - 1)
redis.call('ZREMRANGEBYRANK', tokens, 0, -10001)
redis.call('ZADD', tokens, first or 0, token)
for _, item in ipairs(repeats) do redis.call('ZADD', tokens, item[2], token .. ' ' .. item[1]) end
redis.call('EXPIRE', tokens, 600)
local lifetimes = { [events] = events_ttl, [marks] = events_ttl, [holes] = counter_ttl, [counter] = counter_ttl }
for key, ttl in pairs(lifetimes) do
  if events_ttl == '0' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ttl) end
end
return { first or 0, repeats }
