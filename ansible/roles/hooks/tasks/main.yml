- name: Copy the hooks
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /etc/noderoll/hooks/{{ item | basename }}
    owner: root
    group: root
    mode: "0755"
  loop: "{{ noderoll_hooks }}"
