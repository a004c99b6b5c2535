-- Returns the epoch, the start and the end, then consecutive entries. A hole is an empty string.
local offset, limit, budget = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local state = redis.call('HMGET', counter, 'epoch', 'next')
if not state[1] then return { '', 0, 0 } end
local past = tonumber(state[2])
local start, read = past - redis.call('XLEN', events), reader()
local reply = { state[1], start, past }
local index = math.max(offset, start)
local stop = math.min(index + limit, past)
while index < stop and budget > 0 do
  local count = math.min(16, stop - index) -- a few at a time, since each may be megabytes
  for _, entry in ipairs(redis.call('XRANGE', events, index .. '-1', '+', 'COUNT', count)) do
    if budget > 0 then reply[#reply + 1] = read(entry) end
    budget = budget - #reply[#reply]
  end
  index = index + count
end
return reply
