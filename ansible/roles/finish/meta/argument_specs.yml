argument_specs:
  main:
    short_description: Verify the node, and put it back in service
    options:
      noderoll_change:
        description: The name of the change.
        type: str
        required: true
