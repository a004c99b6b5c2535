-- Turns the entries with these indices (ARGV from 2) into holes, if the log still has that epoch.
local epoch, past = unpack(redis.call('HMGET', counter, 'epoch', 'next'))
if epoch ~= ARGV[1] then return end
past = tonumber(past)
local floor = start_of(past)
for i = 2, #ARGV do redis.call('XDEL', events, ARGV[i] .. '-1') end
redis.call('HSET', counter, 'floor', floor, 'edge', oldest_index(past))
