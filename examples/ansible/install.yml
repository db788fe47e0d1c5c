# ansible-playbook install.yml -e coordinator=HOST -e package=PATH/noderoll-agent_0.1.0_amd64.deb
- name: Install and enrol the agents
  hosts: workers
  become: true
  gather_facts: false
  roles:
    - role: noderoll.hosts.agent
      noderoll_coordinators: ["{{ coordinator }}"]
      noderoll_package_file: "{{ package }}"
      noderoll_labels: {managed-by: ansible}
    - role: noderoll.hosts.hooks
      noderoll_hooks: ["{{ playbook_dir }}/../hooks/show-host"]
