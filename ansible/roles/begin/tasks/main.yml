- name: Make sure that no host waits for another's begin
  noderoll.hosts.require_strategy:

- name: Wait for this host's turn, and drain it
  ansible.builtin.command:
    argv: >-
      {{ ['noderoll-agent', 'begin', '-o', 'json', '--change', noderoll_change, '--method', noderoll_method, '--hold', noderoll_hold]
         + (['--revision=' ~ noderoll_revision] if noderoll_revision | string else []) }}
  register: noderoll_begun
  changed_when: noderoll_begun.rc == 0 and (noderoll_begun.stdout | from_json).changed

- name: Note whether there is anything to do
  ansible.builtin.set_fact:
    noderoll_held: "{{ ansible_check_mode or (noderoll_begun.stdout | from_json).state == 'Held' }}"
