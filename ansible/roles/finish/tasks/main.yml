# A handler that restarts the kubelet must run while the node is still drained.
- name: Run the handlers that are due
  ansible.builtin.meta: flush_handlers

- name: Verify the node, and put it back in service
  ansible.builtin.command:
    argv: [noderoll-agent, finish, -o, json, --change, "{{ noderoll_change }}"]
  register: noderoll_finished
  changed_when: noderoll_finished.rc == 0 and (noderoll_finished.stdout | from_json).changed
  when: noderoll_held | default(true)
