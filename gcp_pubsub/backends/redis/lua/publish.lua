-- Stores messages and numbers them, once however often it is called. Returns their places and indices, packed.
-- A delayed message has the index -1. Nil asks for another call.
local sent = KEYS[OWN_KEYS]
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

if fire_timers() == 0 then return end -- this publish must not overtake those that are due
local event_ids = {}
for _, head in ipairs(heads) do event_ids[#event_ids + 1] = head[3] or nil end
look_up(event_ids)

local next_index = tonumber(redis.call('HGET', log, 'next') or 0)
local indices, at, last, sooner = {}, 0, nil, false
for i, head in ipairs(heads) do
  local size, fields, event_id, due = unpack(head)
  local body, index, mark = bodies:sub(at + 1, at + size), false, nil
  at = at + size
  if event_id then index, mark = find_repeat(event_id, body, fields) end
  if due then
    sooner = set_timer(due, body, fields) or sooner
  elseif not index then
    index, next_index = next_index, next_index + 1
    last = redis.call('XADD', stream, '*', 'event', body, 'index', index, unpack(fields))
    if mark then remember(mark, last) end
  end
  indices[i] = index or -1
end
redis.call('HSET', log, 'next', next_index)
open_log()
save_marks()

local time, reply = now(), cmsgpack.pack({ places, indices })
redis.call('HSET', sent, publisher, string.format('%d %d ', time + memory, request) .. reply)
if redis.call('PTTL', sent) < memory then redis.call('PEXPIRE', sent, memory) end
if not previous then -- each newcomer clears away a few of those that have gone
  for other, its_request in pairs(record(redis.call('HRANDFIELD', sent, 4, 'WITHVALUES'))) do
    if tonumber(its_request:match('%d+')) < time then redis.call('HDEL', sent, other) end
  end
end

cap(max_length, max_backlog, last or describe().last)
if last or sooner then ring() end
return reply
