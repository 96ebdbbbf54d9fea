-- Reserves the ids of all of a request's choices, or of none, for its first reader. It can then be
-- stopped while its prompt is still being prepared. Returns 'reserved', 'in_use', 'over_limit',
-- or 'no_room' if its key's requests take more than `max_bytes` already.
local first, options = load(args.id), args.options
if first.state then
  local _, is_listed = other_readers(first, args.reader)
  return is_listed and 'reserved' or 'in_use'
end
if wait_for_room(account_of(options, 'requests'), 0, args.max_bytes) then return 'no_room' end
local ids = {args.id}
for id in string.gmatch(options.others or '', '%S+') do ids[#ids + 1] = id end

if options.scope then
  local open_key = key('open', options.scope)
  local counted = args.counts_once and {ids[#ids]} or ids -- the last job is the last in turn
  local function is_over_limit()
    return options.limit and call('SCARD', open_key) + #counted > options.limit
  end
  if is_over_limit() then
    for _, id in ipairs(call('SMEMBERS', open_key)) do
      local state = call('HGET', key('request', id), 'state')
      if not state or state == 'finished' then call('SREM', open_key, id) end
    end
    if is_over_limit() then return 'over_limit' end
  end
  call('SADD', open_key, unpack(counted))
end

for _, id in ipairs(ids) do
  local request = {id = id}
  if next(options) then save(request, options) end
  options.view, options.others = nil, nil -- only the first choice has these
  -- The later jobs of a large request wait for its earlier ones, however long those take.
  if args.counts_once then options.part_of, options.longest_wait = args.id, nil end
  save(request, {version = PROTOCOL_VERSION, state = 'preparing', model = args.model,
    reserved_at = now, last_event = 0, gateway = gateway_of(args.reader), readers = ''})
  add_reader(request, args.reader)
  call('DEL', key('events', id))
  renew_expiry(request)
end
return 'reserved'
