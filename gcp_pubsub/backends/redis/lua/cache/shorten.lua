-- Applies a publisher's max_events, which a full Redis does not let append.lua do.
redis.call('XTRIM', events, 'MAXLEN', ARGV[1])
collectgarbage() -- what scripts have left counts against maxmemory too
