-- Stores messages and numbers them, once however often it is called. Returns their places and their indices, packed.
local sent = KEYS[3]
local max_length, max_backlog = ARGV[2], tonumber(ARGV[3])
local publisher, memory, request = ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
local places, heads = unpack(cmsgpack.unpack(ARGV[7]))
local bodies = ARGV[8]

-- A publisher has one request in flight for a topic, their numbers rise, and a retry adds no message.
local previous = redis.call('HGET', sent, publisher)
if previous then
  local number, reply = previous:match('^%d+ (%d+) (.*)')
  if request <= tonumber(number) then return reply end
end

local first = tonumber(redis.call('HGET', log, 'next') or 0)
local indices, last, at = {}, nil, 0
for i, head in ipairs(heads) do
  local body = bodies:sub(at + 1, at + head[1])
  at = at + head[1]
  indices[i] = first + i - 1
  last = redis.call('XADD', stream, '*', 'event', body, 'index', indices[i], unpack(head[2]))
end
redis.call('HSET', log, 'next', first + #heads, 'max_length', max_length)
if first == 0 then open_log() end

local time, reply = now(), cmsgpack.pack({ places, indices })
redis.call('HSET', sent, publisher, string.format('%d %d ', time + memory, request) .. reply)
if redis.call('PTTL', sent) < memory then redis.call('PEXPIRE', sent, memory) end
if not previous then -- each newcomer clears away a few of those that have gone
  for other, its_request in pairs(record(redis.call('HRANDFIELD', sent, 4, 'WITHVALUES'))) do
    if tonumber(its_request:match('%d+')) < time then redis.call('HDEL', sent, other) end
  end
end

keep(owed_from(last))
if max_backlog > 0 and redis.call('XLEN', stream) > max_backlog then
  redis.call('XTRIM', stream, 'MAXLEN', max_backlog)
end
ring()
return reply
