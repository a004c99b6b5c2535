-- Creates a group unless it exists.
local name, start = ARGV[2], ARGV[3]
if find_group(name) then
  open_log()
  renew()
else
  local info = describe()
  if start == 'latest' then create_group(name, '$', info.added) else create_group(name, '0', info.removed) end
end
return { server(), redis.call('HGET', log, 'epoch'), redis.call('HGET', log, 'seek:' .. name) or '' }
