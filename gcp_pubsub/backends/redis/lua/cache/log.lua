-- Begins every script of the cache. The entry with index N has the id N-1, and the indices have no break.
-- A hole is an empty entry, or one that `holes` lists.
local counter, events, tokens, marks, holes = unpack(KEYS)

-- Returns a function that gives what an entry holds.
local function reader()
  local has_holes = redis.call('HEXISTS', counter, 'marked') == 1 and redis.call('EXISTS', holes) == 1
  return function(entry)
    return has_holes and redis.call('ZSCORE', holes, entry[1]) and '' or entry[2][2]
  end
end

-- A worker of format version 1 clears only the first three keys, so the others may be of an earlier epoch.
local function adopt()
  if redis.call('HSETNX', counter, 'marked', 1) == 1 then redis.call('UNLINK', marks, holes) end
end
