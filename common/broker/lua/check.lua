-- Raises the error that would keep a request from being served, and changes nothing. Its first
-- command, which scripts.py adds, has shown that Redis takes writes.

has_subscriber(KEY.absent)
-- A cluster refuses this, since the two keys have different hash slots.
call('EXISTS', KEY.absent, RQ_KEY.queues)

-- An ACL that lacks one command would stop a script halfway. Redis 6.2 cannot be asked about that.
local has_dry_run, dry_run = pcall(function() return redis.acl_check_cmd end)
if not (has_dry_run and dry_run) then return call('PUBLISH', KEY.absent, '') end

-- Only the right number of arguments gets an answer.
local function is_allowed(command, name)
  for count = 5, 0, -1 do
    local is_answered, answer = pcall(dry_run, command, unpack({name, name, name, name, name}, 1, count))
    if is_answered then return answer end
  end
  return true
end

for _, command in ipairs(args.commands) do
  if not is_allowed(command, KEY.absent) then
    return redis.error_reply('NOPERM the user may not run ' .. command .. ' on ' .. KEY.absent)
  end
end
