-- Gives a worker what waits for it, then what was returned, then new entries.
local turn, count, max_bytes = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local ordered, tend, polite = ARGV[8] == '1', ARGV[9] == '1', ARGV[10] == '1'
local known_server, known_epoch, seen = ARGV[11], ARGV[12], ARGV[13]
local only_waiting = count == 0 -- the window is full, but for the event that was just nacked
count = math.max(count, 1)

local MAX_WAITING = 10000 -- for one worker; it bounds the time for which a script holds Redis
local this_server = server()
local forgotten = this_server ~= known_server and forgot(known_epoch, seen)
local given, scanned, bytes, held_back = {}, 0, 0, false

local function reply(more, after, next_expiry)
  return {
    this_server, redis.call('HGET', log, 'epoch') or '', forgotten and 1 or 0,
    packed_page(),
    more and 1 or 0, held_back and 1 or 0, after, lost, next_expiry,
  }
end

local state = find_group(group)
if not state then
  -- A cleared topic stays away until someone publishes to it.
  if not exists() and this_server == known_server then return reply(false, '0-0', lease) end
  create_group(group, '0', 0)
  state = find_group(group)
end
local after = state['last-delivered-id']
if not recover(turn) then return reply(false, after, lease) end

local time = now()
beat()
for _, worker in ipairs(redis.call('ZRANGE', workers, '-inf', time, 'BYSCORE')) do dismiss(worker, 1) end

local function reclaim_strays()
  for _, fields in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    local name = record(fields).name
    local worker = name:match('^(py%-%x+)$') or name:match('^(py%-%x+):next$')
    local expiry = worker and redis.call('ZSCORE', workers, worker)
    if worker and not expiry then
      dismiss(worker, 1)
    elseif name == worker or not (worker or name == RETURNED) then
      -- What was left alone for twice the lease: by another program, or by a worker up to its last sign of life.
      local idle = 2 * lease + (worker and math.max(0, time + lease - expiry) or 0)
      for _, item in ipairs(pending(name, MAX_WAITING, idle)) do move(item[1], RETURNED, item[4] + 1) end
    end
  end
end

local function count_trimmed()
  local info, read = describe(), state['entries-read']
  if (not info.first or before(after, info.first)) and read ~= info.removed then
    if read and after ~= info.last then lost = lost + math.max(0, info.removed - read) end
    redis.call('XGROUP', 'SETID', stream, group, after, 'ENTRIESREAD', info.removed)
  end
end

local function room()
  return scanned < count and bytes < max_bytes
end

local function give(entry, fields, attempt)
  add_to_page(entry, fields, attempt, fields.run)
  given[#given + 1] = entry[1]
end

local alone = redis.call('ZCARD', workers) == 1
local owners, tails, rung = {}, {}, false

-- The worker that has an entry's run, which becomes this one if none has.
local function owner_of(id, fields)
  local run = ordered and run_of(fields)
  if not run then return me end
  if not owners[run] then
    local tail = not alone and redis.call('HGET', runs, run)
    local worker = tail and (holder(tail) or ''):gsub(':next$', '')
    if worker and redis.call('ZSCORE', workers, worker) then
      owners[run] = worker
      if before(id, tail) then tails[run] = tail end
    else
      owners[run] = me
    end
  end
  if not tails[run] or before(tails[run], id) then tails[run] = id end
  return owners[run]
end

local function route(entry, attempt, is_new)
  local id, fields = entry[1], record(entry[2])
  bytes = bytes + #(fields.event or '')
  if fields.redrive and fields.redrive ~= group then return redis.call('XACK', stream, group, id) end
  local owner = owner_of(id, fields)
  if owner == me then
    if not is_new then move(id, me, attempt) end
    give(entry, fields, attempt)
  else
    move(id, next_of(owner), attempt)
    rung = true
  end
end

-- Calls `take` with a consumer's entries, oldest first, while there is room.
local function drain(consumer, take)
  if not room() then return end
  for _, item in ipairs(pending(consumer, count - scanned)) do
    if not room() then return end
    local entry = entry_at(item[1])
    if entry then take(entry, item[4]) else lost = lost + redis.call('XACK', stream, group, item[1]) end
    scanned = scanned + 1
  end
  if room() then redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer) end
end

-- Lowers `count` to what leaves all workers equally busy, and returns whether that leaves entries for the others.
-- Or the worker that Redis happens to tell first would take everything, up to its whole window.
local function keep_to_share()
  local held = {}
  for _, consumer in ipairs(redis.call('XPENDING', stream, group)[4] or {}) do held[consumer[1]] = consumer[2] end
  local free = (state.lag or 0) + (held[RETURNED] or 0)
  local total, all = free, redis.call('ZRANGE', workers, 0, -1)
  for _, worker in ipairs(all) do total = total + (held[worker] or 0) + (held[next_of(worker)] or 0) end
  local share = math.max(0, math.ceil(total / #all) - (held[me] or 0))
  if share >= math.min(free, count - scanned) then return false end
  count, rung = scanned + share, share > 0
  return true
end

local function someone_is_swamped()
  if state.pending < MAX_WAITING then return false end
  for _, fields in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
    local consumer = record(fields)
    if consumer.name:sub(-5) == ':next' and consumer.pending >= MAX_WAITING then return true end
  end
end

local function read_new()
  count_trimmed()
  while room() do
    local wanted = math.min(CHUNK, count - scanned)
    local read = redis.call('XREADGROUP', 'GROUP', group, me, 'COUNT', wanted, 'STREAMS', stream, '>')
    local entries = read and read[1][2] or {}
    for _, entry in ipairs(entries) do
      route(entry, 1, true)
      after = entry[1]
    end
    scanned = scanned + #entries
    if #entries < wanted then return end
  end
end

-- Acks leave `runs` alone. It is swept here once most of it is stale, which costs a constant for each run.
local function sweep_runs()
  if state.pending == 0 then return redis.call('UNLINK', runs) end
  if redis.call('HLEN', runs) < 2 * state.pending + 1000 then return end
  for run, tail in pairs(record(redis.call('HGETALL', runs))) do
    if not holder(tail) then redis.call('HDEL', runs, run) end
  end
end

if tend then
  reclaim_strays()
  renew()
end
sweep_runs()
drain(next_of(me), function(entry, attempt)
  local fields = record(entry[2])
  bytes = bytes + #(fields.event or '')
  move(entry[1], me, attempt)
  give(entry, fields, attempt)
end)
if room() and not only_waiting then
  held_back = polite and not alone and keep_to_share()
  drain(RETURNED, route)
  if room() and not someone_is_swamped() then read_new() end
end

for run, tail in pairs(tails) do redis.call('HSET', runs, run, tail) end
redis.call('HSET', turns, me, turn .. ' ' .. table.concat(given, ' '))
keep_state()
if rung then ring() end
return reply(not room(), after, redis.call('ZRANGE', workers, 0, 0, 'WITHSCORES')[2] - time)
