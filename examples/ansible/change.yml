# Starts on every worker at once. noderoll lets them out in turn, and each only once for this revision.
- name: Change the workers
  hosts: workers
  become: true
  gather_facts: false
  strategy: host_pinned
  roles:
    - role: noderoll.hosts.change
      noderoll_change: file-limits
      noderoll_revision: "1"
      noderoll_tasks: "{{ playbook_dir }}/file-limits.yml"
