- name: Raise the limit on open files
  ansible.builtin.copy:
    dest: /etc/systemd/system.conf.d/
    src: "{{ playbook_dir }}/file-limits.conf"
    mode: "0644"

- name: Reboot
  ansible.builtin.reboot:
