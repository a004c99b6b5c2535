-- Enters a worker in its group, unless the live ones have another filter: each would ack what the others want.
local start = ARGV[8]
local theirs = redis.call('HGET', turns, 'filter') or 'none' -- workers of format version 1 state none
if redis.call('ZCOUNT', workers, now(), '+inf') == 0 then theirs = filter end
if theirs == filter then
  open_group(group, start)
  beat()
  redis.call('HSET', turns, 'filter', filter)
  keep_state()
end
return { last_seek, lost, server(), redis.call('HGET', log, 'epoch') or '', theirs }
