argument_specs:
  main:
    short_description: Run roles or tasks with the node drained. The play needs `host_pinned` or a `serial` of 1
    options:
      noderoll_change:
        description: The name of the change.
        type: str
        required: true
      noderoll_roles:
        description: Roles to run while the node is drained.
        type: list
        default: []
      noderoll_tasks:
        description: A file of tasks to run after those.
        type: str
        default: ""
      noderoll_revision:
        description: Once the change has finished with this revision, `noderoll_held` is false and nothing is drained.
        type: str
        default: ""
      noderoll_method:
        description: InPlace, or Rejoin to have the host leave its cluster and be cleaned too.
        type: str
        default: InPlace
      noderoll_hold:
        description: How long the play may keep the node.
        type: str
        default: 2h
