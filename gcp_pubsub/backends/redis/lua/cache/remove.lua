-- Turns the entries with these indices (ARGV from 2) into holes, if the log still has that epoch.
local epoch, past = unpack(redis.call('HMGET', counter, 'epoch', 'next'))
local length = redis.call('XLEN', events)
if epoch ~= ARGV[1] or length == 0 then return end
local SHORT, MOST_EVENTS, MOST_BYTES = 1000, 50000, 64 * 2 ^ 20

local function expire(key, ttl)
  if ttl > 0 then redis.call('PEXPIRE', key, ttl) end
end

adopt()
for i = 2, #ARGV do redis.call('ZADD', holes, ARGV[i], ARGV[i] .. '-1') end
redis.call('ZREMRANGEBYSCORE', holes, '-inf', past - length - 1)
expire(holes, redis.call('PTTL', counter))

-- Redis cannot empty an entry, and readers of format version 1 misnumber all that follows a deleted one.
-- So the stream is written anew, when that is worth it and will not hold Redis for long.
local worth_it = length <= SHORT or redis.call('ZCARD', holes) >= length / 4
if worth_it and length <= MOST_EVENTS and (tonumber(redis.pcall('MEMORY', 'USAGE', events)) or 0) <= MOST_BYTES then
  local entries, ttl, read = redis.call('XRANGE', events, '-', '+'), redis.call('PTTL', events), reader()
  redis.call('DEL', events)
  for _, entry in ipairs(entries) do redis.call('XADD', events, entry[1], 'event', read(entry)) end
  redis.call('UNLINK', holes)
  expire(events, ttl == 0 and 1 or ttl)
end
