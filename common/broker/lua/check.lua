-- Raises the error that would keep a request from being served, and leaves no trace. Its first
-- command, which scripts.py adds, has shown that Redis takes writes.
local name = KEY.absent
call('DEL', name)
call('EXISTS', name, RQ_KEY.queues) -- a cluster refuses keys of different hash slots
call('PUBLISH', name, '')
has_subscriber(name)

-- Redis 6.2 has no dry run, so there the command runs, and what it wrote is deleted.
local function run_and_undo(...)
  local reply = redis.pcall(...)
  call('DEL', name)
  local text = type(reply) == 'table' and reply.err or ''
  assert(not string.find(text, 'number of args'))
  return not string.find(text, 'The user executing the script')
end
local dry_run = rawget(redis, 'acl_check_cmd') or run_and_undo

-- Only the right number of arguments gets an answer.
local function is_allowed(command)
  local arguments = {name, name, name, name, name}
  for count = #arguments, 0, -1 do
    local is_answered, answer = pcall(dry_run, command, unpack(arguments, 1, count))
    if is_answered then return answer end
  end
  return true
end

-- An ACL that lacks one command would stop a script halfway.
for _, command in ipairs(args.commands) do
  if not is_allowed(command) then
    return redis.error_reply('NOPERM the user may not run ' .. command .. ' on ' .. name)
  end
end
