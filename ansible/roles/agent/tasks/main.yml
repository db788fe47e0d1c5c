- name: Install the agent from the host's repositories
  ansible.builtin.package:
    name: noderoll-agent
  when: not noderoll_package_file

- name: Install the agent from a file
  ansible.builtin.include_tasks: from-file.yml
  when: noderoll_package_file | length > 0

- name: Ask where the host stands
  ansible.builtin.command: noderoll-agent status -o json
  register: noderoll_status
  changed_when: false
  check_mode: false
  # In check mode the agent may not be installed yet.
  failed_when: noderoll_status.rc != 0 and not ansible_check_mode

- name: Enrol the host
  when: noderoll_status.rc == 0 and not (noderoll_status.stdout | from_json).enrolled
  block:
    - name: Make a token for this host alone
      ansible.builtin.command: noderoll token create --uses 1 --ttl 10m
      delegate_to: localhost
      become: false
      register: noderoll_new_token
      changed_when: true
      failed_when: false
      no_log: true
      when: not noderoll_token

    - name: Get the host an identity
      ansible.builtin.command:
        argv: >-
          {{ ['noderoll-agent', 'enroll', '--token-file', '/dev/stdin', '--coordinator', noderoll_coordinators | join(',')]
             + noderoll_labels.items() | map('join', '=') | map('regex_replace', '^', '--label=') | list
             + (['--allow-scripts'] if noderoll_allow_scripts | bool else []) }}
        stdin: "{{ noderoll_token or noderoll_new_token.stdout | default('') }}"
      register: noderoll_enrolment
      changed_when: noderoll_enrolment.rc == 0
      failed_when: false
      no_log: true

    # The two tasks above hide all that they print, and with it the cause of a failure.
    - name: Say why that failed
      ansible.builtin.fail:
        msg: >-
          {{ noderoll_enrolment.stderr if noderoll_new_token.rc | default(0) == 0
             else 'cannot make a token: ' ~ (noderoll_new_token.stderr | default('') or noderoll_new_token.msg) }}
      when: noderoll_enrolment.rc | default(0) != 0

- name: Start the agent
  ansible.builtin.systemd:
    name: noderoll-agent
    enabled: true
    state: started
  when: noderoll_status.rc == 0

- name: Set the reboot timer
  ansible.builtin.systemd:
    name: noderoll-reboot.timer
    enabled: "{{ noderoll_reboot_timer }}"
    state: "{{ 'started' if noderoll_reboot_timer | bool else 'stopped' }}"
  when: noderoll_status.rc == 0 and noderoll_reboot_timer is defined
