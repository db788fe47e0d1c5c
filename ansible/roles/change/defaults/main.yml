noderoll_roles: []
noderoll_tasks: ""
noderoll_revision: ""
noderoll_method: InPlace
noderoll_hold: 2h
