- name: Begin the change
  ansible.builtin.include_role:
    name: noderoll.hosts.begin

- name: Make the change
  when: noderoll_held
  block:
    - name: Run the roles
      ansible.builtin.include_role:
        name: "{{ noderoll_role }}"
      loop: "{{ noderoll_roles }}"
      loop_control:
        loop_var: noderoll_role

    - name: Run the tasks
      ansible.builtin.include_tasks: "{{ noderoll_tasks }}"
      when: noderoll_tasks | length > 0

    - name: Run the handlers, which may fail too
      ansible.builtin.meta: flush_handlers
  rescue:
    - name: Leave the node cordoned and counted
      ansible.builtin.command:
        argv: [noderoll-agent, fail, --change, "{{ noderoll_change }}", "--reason={{ noderoll_culprit }} failed"]
      vars:
        # Ansible 2.14 does not say which handler it was.
        noderoll_culprit: >-
          {{ "the task '" ~ ansible_failed_task.name ~ "'" if ansible_failed_task is defined else "a handler" }}
      changed_when: true

    - name: Stop with this host
      ansible.builtin.fail:
        msg: "{{ noderoll_change }} failed, and the node stays cordoned. Fix the cause, and run the play again."

- name: Finish the change
  ansible.builtin.include_role:
    name: noderoll.hosts.finish
