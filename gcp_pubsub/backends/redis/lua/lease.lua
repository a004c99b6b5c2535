-- Gives a lease (KEYS[1]) to an owner for some ms, or with 0 frees it, if `holder` has it or with `or_free` no one has.
-- Returns whether it did, and who had the lease.
local holder, or_free, owner, ttl = ARGV[1], ARGV[2] == '1', ARGV[3], ARGV[4]
local current = redis.call('GET', KEYS[1])
if not (current == holder or (or_free and not current)) then return { 0, current } end
if ttl == '0' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], owner, 'PX', ttl) end
return { 1, current }
