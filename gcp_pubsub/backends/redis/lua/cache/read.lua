-- Returns the epoch, the start and the end, then consecutive entries. A hole is an empty string.
local offset, limit, budget = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local state = redis.call('HMGET', counter, 'epoch', 'next')
if not state[1] then return { '', 0, 0 } end
local past = tonumber(state[2])
local start = start_of(past)
local reply = { state[1], start, past }
local index = math.max(offset, start)
local stop = math.min(index + limit, past)
while index < stop and budget > 0 do
  local last, found = math.min(index + 16, stop) - 1, {} -- a few at a time, since each may be megabytes
  for _, entry in ipairs(redis.call('XRANGE', events, index .. '-1', last .. '-1')) do
    found[index_in(entry)] = entry[2][2]
  end
  while index <= last and budget > 0 do
    reply[#reply + 1] = found[index] or ''
    index, budget = index + 1, budget - #reply[#reply]
  end
end
return reply
