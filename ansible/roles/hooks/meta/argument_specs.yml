argument_specs:
  main:
    short_description: Copy hooks to the host
    options:
      noderoll_hooks:
        description: Files on the controller. Each becomes the hook of its name.
        type: list
        required: true
