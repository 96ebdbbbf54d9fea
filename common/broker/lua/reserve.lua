-- Reserves a request's id for its first reader, so that it can be stopped while its prompt is still
-- being prepared. Returns 'reserved', 'in_use' or 'over_limit'.
local request, options = load(args.id), args.options
if request.state then
  local _, is_listed = other_readers(request, args.reader)
  return is_listed and 'reserved' or 'in_use'
end

if options.scope then
  local open_key = key('open', options.scope)
  local function is_at_limit() return options.limit and call('SCARD', open_key) >= options.limit end
  if is_at_limit() then
    for _, id in ipairs(call('SMEMBERS', open_key)) do
      local state = call('HGET', key('request', id), 'state')
      if not state or state == 'finished' then call('SREM', open_key, id) end
    end
    if is_at_limit() then return 'over_limit' end
  end
  call('SADD', open_key, args.id)
end

if next(options) then save(request, options) end
save(request, {version = PROTOCOL_VERSION, state = 'preparing', model = args.model, last_event = 0,
  gateway = gateway_of(args.reader), readers = ''})
add_reader(request, args.reader)
call('DEL', key('events', args.id))
renew_expiry(request)
return 'reserved'
