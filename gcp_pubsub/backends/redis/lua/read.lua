-- Returns the entries after an id, or from the beginning if the reader's epoch is over.
local known_server, epoch, after = ARGV[2], ARGV[3], ARGV[4]
local count, max_bytes, tend = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7] == '1'

local this_server = server()
local forgotten = this_server ~= known_server and forgot(epoch, after)
local state = redis.call('HMGET', log, 'epoch', 'next')
if epoch ~= '' and epoch ~= state[1] then after = '0-0' end
local info = describe()
local passed_by = not info.first or before(after, info.first)

local scanned, more = 0, true
while more and scanned < count and page.bytes < max_bytes do
  local wanted = math.min(CHUNK, count - scanned)
  local entries = redis.call('XRANGE', stream, '(' .. after, '+', 'COUNT', wanted)
  for _, entry in ipairs(entries) do
    local fields = record(entry[2])
    if not fields.redrive then add_to_page(entry, fields, 1, fields.run) end
    after = entry[1]
  end
  scanned = scanned + #entries
  more = #entries == wanted and after ~= info.last
end

if tend then renew() end
return {
  this_server, state[1] or '', forgotten and 1 or 0, packed_page(),
  more and 1 or 0, after, scanned, passed_by and info.removed or 0, info.added, tonumber(state[2] or 0),
}
