-- Deletes what is left of a request that has ended, and frees its room among the stored responses.
local account = account_of(load(args.id), 'stored')
call('DEL', key('request', args.id), key('events', args.id), key('conversation', args.id))
charge(account, args.id)
