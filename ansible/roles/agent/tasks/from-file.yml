- name: Copy the package
  ansible.builtin.copy:
    src: "{{ noderoll_package_file }}"
    dest: /var/cache/noderoll-agent/
    mode: "0644"
  register: noderoll_package

- name: Install the .deb
  ansible.builtin.apt:
    deb: "{{ noderoll_package.dest }}"
  when:
    - noderoll_package_file.endswith('.deb')
    - not (ansible_check_mode and noderoll_package.changed)

- name: Install the .rpm
  ansible.builtin.dnf:
    name: "{{ noderoll_package.dest }}"
    disable_gpg_check: true
  when:
    - noderoll_package_file.endswith('.rpm')
    - not (ansible_check_mode and noderoll_package.changed)
