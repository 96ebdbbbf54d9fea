-- Takes a request's id, so that it can be stopped while its prompt is still being prepared.
-- Returns 0 if the id is in use.
if call('EXISTS', key('request', args.id)) == 1 then return 0 end
call('HSET', key('request', args.id), 'version', PROTOCOL_VERSION, 'state', 'preparing',
  'gateway', args.gateway, 'model', args.model, 'last_event', 0)
call('DEL', key('events', args.id))
keep_open(args.id)
return 1
