argument_specs:
  main:
    short_description: Install the agent, enrol the host and start the agent
    options:
      noderoll_coordinators:
        description: The address of each coordinator, as HOST or HOST:PORT.
        type: list
        required: true
      noderoll_package_file:
        description: A .deb or an .rpm on the controller. Without it, the package comes from the host's repositories.
        type: str
        default: ""
      noderoll_token:
        description: An enrolment token. Without it, `noderoll token create` is run on the controller for each host.
        type: str
        default: ""
      noderoll_labels:
        description: By which a rollout can pick a host that has no Node yet. They are read only at enrolment; later, use `noderoll label`.
        type: dict
        default: {}
      noderoll_allow_scripts:
        description: Whether the host takes `run` steps too. It is read only at enrolment.
        type: bool
        default: false
      noderoll_reboot_timer:
        description: Whether the host reboots in its turn whenever its OS asks for that. Unset, the timer is left as it is.
        type: bool
