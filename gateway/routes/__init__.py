"""The routes that belong to no dialect: one request's status, stop and resume, and the fleet."""
