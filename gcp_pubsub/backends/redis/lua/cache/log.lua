-- Begins every script of the cache. The entry with index N has the id N-1, and a hole has no entry.
local counter, events, tokens, marks = unpack(KEYS)

local function index_in(entry)
  return tonumber(entry[1]:match('%d+'))
end

local function oldest_index(past)
  local entry = redis.call('XRANGE', events, '-', '+', 'COUNT', 1)[1]
  return entry and index_in(entry) or past
end

-- The oldest index that retention has not taken. Those from `floor` to before `edge` are holes.
local function start_of(past)
  local floor, edge = unpack(redis.call('HMGET', counter, 'floor', 'edge'))
  if not edge then return past - redis.call('XLEN', events) end
  local oldest = oldest_index(past)
  return oldest <= tonumber(edge) and tonumber(floor) or oldest
end
