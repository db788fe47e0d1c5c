noderoll_roles: []
noderoll_tasks: ""
