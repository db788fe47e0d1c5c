argument_specs:
  main:
    short_description: Run roles or tasks with the node drained. It takes the variables of `begin` too, and has its needs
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
